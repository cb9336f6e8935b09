#pragma once

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <libswscale/swscale.h>
}

#include "media/formats/shared_library.h"

namespace isoline::media {

struct Ffmpeg : SharedLibrary {
  Ffmpeg()
      : SharedLibrary("video", {"libavformat.so." AV_STRINGIFY(LIBAVFORMAT_VERSION_MAJOR),
                                "libswscale.so." AV_STRINGIFY(LIBSWSCALE_VERSION_MAJOR)}) {
    av_log_set_level(AV_LOG_QUIET);
  }

  ISOLINE_FUNCTION(av_find_best_stream);
  ISOLINE_FUNCTION(av_frame_alloc);
  ISOLINE_FUNCTION(av_frame_free);
  ISOLINE_FUNCTION(av_free);
  ISOLINE_FUNCTION(av_log_set_level);
  ISOLINE_FUNCTION(av_malloc);
  ISOLINE_FUNCTION(av_packet_alloc);
  ISOLINE_FUNCTION(av_packet_free);
  ISOLINE_FUNCTION(av_packet_unref);
  ISOLINE_FUNCTION(av_read_frame);
  ISOLINE_FUNCTION(av_strdup);
  ISOLINE_FUNCTION(av_strerror);
  ISOLINE_FUNCTION(avcodec_alloc_context3);
  ISOLINE_FUNCTION(avcodec_free_context);
  ISOLINE_FUNCTION(avcodec_open2);
  ISOLINE_FUNCTION(avcodec_parameters_to_context);
  ISOLINE_FUNCTION(avcodec_receive_frame);
  ISOLINE_FUNCTION(avcodec_send_packet);
  ISOLINE_FUNCTION(avformat_alloc_context);
  ISOLINE_FUNCTION(avformat_close_input);
  ISOLINE_FUNCTION(avformat_find_stream_info);
  ISOLINE_FUNCTION(avformat_open_input);
  ISOLINE_FUNCTION(avio_alloc_context);
  ISOLINE_FUNCTION(avio_context_free);
  ISOLINE_FUNCTION(sws_freeContext);
  ISOLINE_FUNCTION(sws_getCoefficients);
  ISOLINE_FUNCTION(sws_getContext);
  ISOLINE_FUNCTION(sws_scale);
  ISOLINE_FUNCTION(sws_setColorspaceDetails);
#if LIBAVFORMAT_VERSION_MAJOR < 61
  // Deprecated one release before its replacement can be relied on, so its type is spelled out.
  using SideData = uint8_t* (*)(const AVStream*, AVPacketSideDataType, size_t*);
  SideData stream_side_data = reinterpret_cast<SideData>(find("av_stream_get_side_data"));
#else
  ISOLINE_FUNCTION(av_packet_side_data_get);
#endif
};

}  // namespace isoline::media
