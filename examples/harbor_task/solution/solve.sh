#!/bin/bash
awk '{ total += $1 } END { print total }' /app/scores.txt >/app/total.txt
