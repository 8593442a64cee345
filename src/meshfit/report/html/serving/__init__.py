"""The report of `meshfit plan serve`."""
