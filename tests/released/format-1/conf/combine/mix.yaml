# One source per step, drawn by each source's weight, or else by its length.
mode: mix
inner: min_size # zips the sources nested under one top-level entry
