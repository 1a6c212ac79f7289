"""Input checks, special functions and small numerical tools. Nothing here knows about GPs."""
