#pragma once

#include "api/errors.h"
#include "base/cancellation.h"
#include "base/log.h"
#include "engine/request.h"

namespace isoline::api {

// What to tell the client of the exception that is being handled. Logs one that is not its fault.
inline StatusError explain_exception(const std::string& request_id) {
  try {
    throw;
  } catch (const StatusError& error) {
    return error;
  } catch (const InputError& error) {
    return {400, error.what(), error.field()};
  } catch (const engine::Overloaded& error) {
    return {503, error.what()};
  } catch (const engine::Paused& error) {
    return {503, error.what()};
  } catch (const Cancelled&) {
    return {503, std::string(kShuttingDown)};  // Or the client has gone, and hears nothing.
  } catch (const std::bad_alloc&) {
    log::error("request {} failed: out of memory", request_id);
    return {503, "the server is out of memory"};
  } catch (const std::exception& error) {
    log::error("request {} failed: {}", request_id, error.what());
    return {500, error.what()};
  }
}

}  // namespace isoline::api
