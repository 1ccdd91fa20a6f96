# Networks, unless the dataset's presets select another teacher.
_target_: teacher/networks
