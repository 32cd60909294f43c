"""Turns a user's files, or data in memory, into the client store. `loading` is the way in.

detect              tells the format, and which files hold the data
readers/, layout    turn a format, or folders of images, into a `table` of named columns
examples            takes a table through the steps below
  image_files         finds each row's image
  roles               says which column is the input, the label and the user, and each row's split
  labels              gives the label's cells their meaning
  checks              compares the result with the data, and asks where in doubt
convert             numbers the ids and decodes the images, which `data.writing` stores

`readers/paper` gives examples directly, since the schemas of TFF's and FLAIR's files are fixed.
"""
