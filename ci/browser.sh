#!/usr/bin/env bash
# Installs Chromium, for the dashboard's test, unless there is a browser already.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

have chromium || have chromium-browser || have google-chrome ||
    install_system_package Chromium chromium chromium
