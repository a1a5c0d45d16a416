-- There is no `response` hook, as one makes wrk copy every answer into Lua. wrk counts error statuses itself.
function init(args)
  wrk.method = "POST"
  wrk.body = assert(io.open(args[1], "rb")):read("*a")
end

function done(summary, latency)
  local errors = summary.errors
  local broken = errors.connect + errors.read + errors.write + errors.timeout
  print(summary.requests, summary.duration, latency:percentile(50), errors.status, broken)
end
