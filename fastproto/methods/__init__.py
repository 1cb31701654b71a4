"""A method is transforms and then a head: parsing its name, and scoring episodes by it."""
