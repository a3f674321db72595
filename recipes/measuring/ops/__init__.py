"""The op bench: what is timed, and how."""
