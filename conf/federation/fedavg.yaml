# FedAvg: each client trains on its own sensors, and a server averages the shared weights. See docs/traffic.md.
rounds: 20
local_epochs: 1
fraction: 1.0 # of the clients, drawn anew for each round
quorum: null # go on if this many clients answer; null needs all that were asked
reset_optimizer: false # true: a client's optimiser forgets its state after each round
exchange: true
mu: 0.0

clients: null # null: as many as the files below say, or else 10
partition: blocks # or random, graph, file
partition_file: null # graph: a square matrix, or rows of from,to,distance; file: rows of sensor,client
files: null # in place of a partition, a data file for each client

flower: # for clients on other machines
  address: null # the server's HOST:PORT
  site: null # this site's number, from 0; null on the server
  ca_certificate: null # PEM files. Sites need only this one
  certificate: null
  key: null
  site_keys: null # on the server: each site's public key, in their order
  site_key: null # on a site: its private key
  insecure: false # true: no TLS and no keys, on loopback only
  timeout: 3600 # seconds for which the server waits for a site
