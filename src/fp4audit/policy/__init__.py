"""What was meant: settings, presets, intent and exemptions."""
