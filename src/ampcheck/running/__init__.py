"""Orders a case's runs, judges them, and diagnoses a failure."""
