"""The built-in engines, a folder for each family. None imports another, nor the runtime."""
