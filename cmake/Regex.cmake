# Boost.Regex, which is only headers from 1.76 on: the system's copy, or else the one that pip
# installs for a Python build. Its folder v5 came with that release.
find_path(BOOST_REGEX_HEADERS boost/regex/v5/regex.hpp PATH_SUFFIXES libboost_headers/include)
if(NOT BOOST_REGEX_HEADERS)
  message(FATAL_ERROR "moeq needs the headers of Boost 1.76 or later (Debian 12: libboost1.81-dev; "
    "later releases: libboost-dev)")
endif()
add_library(boost_regex_headers INTERFACE IMPORTED)
target_include_directories(boost_regex_headers INTERFACE ${BOOST_REGEX_HEADERS})
