#!/bin/sh
# Shuts this instance down when it is idle or out of time. It needs no agent, no network and no credentials.
# Whether that stops or terminates the instance is set in AWS, by shutdown.py.
# The agent's side is in agent/limits.py. The launch fills in what stands between at signs.
folder=${DLNB_GUARD:-@FOLDER@}
last=$(date +%s)
fetch_until=0

# A file's number, or else the launch's: a damaged file must not keep the machine alive.
setting() {
  value=$(cat "$folder/$1" 2>/dev/null)
  case $value in '' | *[!0-9]*) echo "$2" ;; *) echo "$value" ;; esac
}

# An instance that had stopped gets a few minutes in which its results can be fetched. Only a boot empties /run.
if [ ! -e /run/dlnb-guard ] && [ -e "$folder/alive" ]; then
  if [ -e "$folder/shut-down" ] || [ -e "$folder/fetch-until" ] || [ "$last" -ge "$(setting deadline @DEADLINE@)" ]; then
    fetch_until=$((last + @FETCH@))
    echo "$fetch_until" >"$folder/.guard" && mv -f "$folder/.guard" "$folder/fetch-until" || rm -f "$folder/fetch-until"
  fi
fi
touch /run/dlnb-guard

is_due() {
  if [ "$fetch_until" -gt 0 ] || [ -e "$folder/fetch-until" ]; then
    # No work runs now, so being busy means a transfer, which may finish.
    [ "$now" -ge "$(setting fetch-until "$fetch_until")" ] && [ $((now - busy)) -ge 120 ]
  else
    [ "$now" -ge "$(setting deadline @DEADLINE@)" ] || [ $((now - last)) -ge "$(setting idle @IDLE@)" ]
  fi
}

while :; do
  now=$(date +%s)
  touch "$folder/alive"
  busy=$(stat -c %Y "$folder/busy" 2>/dev/null || echo 0)
  [ "$busy" -le $((now + 60)) ] || busy=0
  [ "$busy" -gt "$last" ] && last=$busy
  # An instance that would terminate is not idle while it holds results.
  [ "$(setting stops 0)" != 1 ] && [ -n "$(ls "$folder/holds" 2>/dev/null)" ] && last=$now
  if is_due; then
    touch "$folder/shut-down"
    @SHUTDOWN@
  fi
  sleep 1
done
