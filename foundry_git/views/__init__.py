"""What people and other tools read: reviews, reports and attestations."""
