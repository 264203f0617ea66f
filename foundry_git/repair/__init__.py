"""Finding and mending damage: `fsck`, `rebuild` and `doctor`."""
