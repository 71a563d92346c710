# The libraries that are only headers: the system's copies, or else those that pip installs. Pip's
# have no CMake packages.
find_package(Python 3.11 QUIET COMPONENTS Interpreter)

function(find_headers target header pip_folder needed)
  find_path(${target}_FOLDER ${header} PATHS ${Python_SITELIB} PATH_SUFFIXES ${pip_folder}/include)
  if(NOT ${target}_FOLDER)
    message(FATAL_ERROR "moeq needs ${needed}")
  endif()
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${${target}_FOLDER})
endfunction()

find_headers(json_headers nlohmann/json.hpp nlohmann_json
  "nlohmann/json 3.10 or later (Debian: nlohmann-json3-dev)")
# Boost.Regex is only headers from 1.76 on, which brought the folder v5.
find_headers(boost_regex_headers boost/regex/v5/regex.hpp libboost_headers
  "the headers of Boost 1.76 or later (Debian 12: libboost1.81-dev; later releases: libboost-dev)")
