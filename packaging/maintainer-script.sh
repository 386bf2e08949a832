#!/bin/sh
# The .deb's postinst, prerm and postrm. It never enables the service, nor starts a stopped one.
set -e
if [ -n "$DPKG_ROOT" ] || [ ! -d /run/systemd/system ]; then exit 0; fi

case "$DPKG_MAINTSCRIPT_NAME $1" in
"postinst configure") { systemctl daemon-reload && systemctl try-restart qptrace.service; } || true ;;
"prerm remove") systemctl disable --now qptrace.service || true ;;
"postrm remove")
  systemctl daemon-reload || true
  # Left there, it would raise QptraceNotSampling for ever.
  rm -f /var/lib/prometheus/node-exporter/qptrace.prom
  ;;
esac
