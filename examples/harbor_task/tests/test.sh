#!/bin/bash
if [[ $(cat /app/total.txt) == 42 ]]; then reward=1; else reward=0; fi
echo $reward >/logs/verifier/reward.txt
