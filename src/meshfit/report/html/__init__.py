"""Reports as one HTML file each. Importing anything below this loads Jinja2 or matplotlib."""
