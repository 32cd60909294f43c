"""Every setting, declared once in `schema`, and the loading of configs."""
