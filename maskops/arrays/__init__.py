"""What differs between the array libraries."""
