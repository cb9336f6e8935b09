#pragma once

#include "base/files.h"
#include "media/encoder_input.h"

// Readers for the settings that transformers' image and video processors share.
namespace isoline::models::vision {

// The member `key` of processor_config.json, or else the older file that holds the same.
JsonFields read_processor_file(const Files& files, const char* key, const char* file);

// Refuses any rescaling but by 1/255. What the file does not say stays as it is.
void read_normalization(const JsonFields& file, media::Normalization& levels);

// From media_io_kwargs.
media::Colour read_background(const JsonFields& kwargs, media::Colour fallback);

}  // namespace isoline::models::vision
