"""The report of `meshfit plan train`."""
