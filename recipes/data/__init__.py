"""From text or token shards to a corpus. `loading.load` is the way in."""
