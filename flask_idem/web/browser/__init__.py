"""The form field and the script that give a page's requests their keys."""
