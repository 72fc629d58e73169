#!/bin/sh
# Ends this instance when it is idle or out of time. It needs no agent, no network and no credentials.
# The agent's side is in agent/limits.py. The launch fills in what stands between at signs.
folder=${DLNB_GUARD:-@FOLDER@}
last=$(date +%s)

# A file's number, or else the launch's: a damaged file must not keep the machine alive.
setting() {
  value=$(cat "$folder/$1" 2>/dev/null)
  case $value in '' | *[!0-9]*) echo "$2" ;; *) echo "$value" ;; esac
}

while :; do
  now=$(date +%s)
  touch "$folder/alive"
  busy=$(stat -c %Y "$folder/busy" 2>/dev/null || echo 0)
  [ "$busy" -gt "$last" ] && [ "$busy" -le $((now + 60)) ] && last=$busy
  [ -n "$(ls "$folder/holds" 2>/dev/null)" ] && last=$now
  if [ "$now" -ge "$(setting deadline @DEADLINE@)" ] || [ $((now - last)) -ge "$(setting idle @IDLE@)" ]; then
    @SHUTDOWN@
  fi
  sleep 1
done
