name: muon
lr: 6e-3 # the best for `mini`; a larger model may want less
