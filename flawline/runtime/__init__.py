"""The Detector, its backends, and the caches of compiled engines and of their parity gate results."""
