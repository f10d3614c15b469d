"""An advert of eight shots, from its storyboard to a smoothed and upscaled film."""
