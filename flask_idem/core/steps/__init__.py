"""Steps: their log and its pages, and the results, failures and arguments that it keeps."""
