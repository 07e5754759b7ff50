# The keys below reach the task's answer() method by name. Add your own here, or with +key=value.
defaults:
  - eval
  - _self_

query: null # retrieval: the description to search for
gallery: null # retrieval: a folder of images, in place of the test split
top: null # retrieval: how many matches to show
input: null # traffic: a file with the latest readings
prompt: null # language: the text to continue
output: null # where to write the picture or the forecast; it replaces only an earlier output
