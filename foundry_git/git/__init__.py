"""Objects and refs on either of two back ends, and transport."""
