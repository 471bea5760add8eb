"""The function that each layer calls, in `layer`, and its paths besides the packed one."""
