"""The built-in backends. The registry imports each one when a call first needs it."""
