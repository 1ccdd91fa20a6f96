source: own
size: null
