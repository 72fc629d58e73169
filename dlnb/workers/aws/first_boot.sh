#!/bin/sh
# Runs once, as root. The launch fills in what stands between at signs.
# The guard comes first, and an instance that can't have one ends at once.
mkdir -p @FOLDER@/holds
systemctl enable --now dlnb-guard.service || { @SHUTDOWN@; }
chown -R @USER@ @FOLDER@

# User data can be read by others, so its host key serves only to fetch this one, which never leaves the machine.
rm -f /etc/ssh/ssh_host_ecdsa_key /etc/ssh/ssh_host_ecdsa_key.pub
ssh-keygen -q -t ecdsa -b 256 -N '' -C '' -f /etc/ssh/ssh_host_ecdsa_key
systemctl try-restart ssh.service || systemctl try-restart sshd.service
install -m 644 /etc/ssh/ssh_host_ecdsa_key.pub @FOLDER@/host_key.pub
