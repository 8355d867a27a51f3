# This is cryobox's own image of that name, so nothing is pulled.
FROM python
WORKDIR /app
COPY scores.txt .
RUN echo 34 >>scores.txt
