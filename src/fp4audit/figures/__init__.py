"""The figures of a step that rules, reports, `compare` and `bench` all derive from an audit."""
