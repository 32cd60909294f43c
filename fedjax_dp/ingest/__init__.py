"""Turns a user's files, or data in memory, into the client store. `loading` is the way in.

detect              tells the format, and which files hold the data
readers/, layout    turn a format, or folders of images, into a `table` of named columns
examples            takes a table through the steps below
  image_files         finds each row's image
  roles               says which column is the input, the label, the user and the split
  splits, label_cells give those cells their meaning
  checks              compares the result with the data, and asks where in doubt
convert             writes the store

The readers of TFF's and FLAIR's files give examples directly, since their schemas are fixed.
"""
