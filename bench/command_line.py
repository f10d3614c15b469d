"""The benchmarks' command lines."""

import argparse


def parser(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def read_options(description, **defaults):
    """Each keyword is an option, of its default's type. One whose default is False takes no value."""
    options = parser(description)
    for name, default in defaults.items():
        flag = f"--{name.replace('_', '-')}"
        if default is False:
            options.add_argument(flag, action="store_true")
        else:
            options.add_argument(flag, type=type(default), default=default)
    return options.parse_args()
