"""The front process: it admits requests, routes their chunks and keeps the stages alive."""
