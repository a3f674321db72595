source: mixture
