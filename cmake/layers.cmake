# Fails unless each folder includes only itself and the folders before it. The build runs it as a script:
#   cmake -D ROOT=checkout -D "FOLDERS=base;trace;..." -P layers.cmake
set(earlier troupe)
foreach(folder IN LISTS FOLDERS)
  list(APPEND earlier ${folder})
  list(JOIN earlier "|" allowed)
  file(GLOB_RECURSE sources RELATIVE ${ROOT} ${ROOT}/${folder}/*.h ${ROOT}/${folder}/*.cpp ${ROOT}/${folder}/*.cu
       ${ROOT}/${folder}/*.cuh ${ROOT}/${folder}/*.inc)
  foreach(source IN LISTS sources)
    file(STRINGS ${ROOT}/${source} includes REGEX "^ *# *include \".*/")
    list(FILTER includes EXCLUDE REGEX "\"(${allowed})/")
    foreach(line IN LISTS includes)
      message(SEND_ERROR "${source} has ${line}, but ${folder}/ may use only the folders before it")
    endforeach()
  endforeach()
endforeach()
