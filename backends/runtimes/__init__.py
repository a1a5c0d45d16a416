"""The built-in runtimes. Each plugin module is light; its `_runner` module imports the ML library."""
