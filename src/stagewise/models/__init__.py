"""The shipped models: ordinary layers, which need nothing from stagewise."""
