"""The models that ship with the farm: the presets, the families' defaults and the demo's weights."""
