"""INT8 calibration: choosing images, activation ranges, weight rounding and the accuracy guard."""
