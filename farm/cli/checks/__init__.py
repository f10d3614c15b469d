"""The checks of `farm doctor`. Each gives findings, and changes nothing."""
