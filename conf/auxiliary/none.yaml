source: none
