# One source after another.
mode: concat
inner: min_size # zips the sources nested under one top-level entry
