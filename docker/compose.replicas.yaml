# One replica per GPU behind HAProxy. For another GPU, copy a replica and add its REPLICA_n line.
name: merge3d
services:
  balancer:
    image: haproxy:3.2
    environment:
      LISTEN: ":8000"
      REPLICA_0: replica-0:8000
      REPLICA_1: replica-1:8000
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    ports: ["${MERGE3D_PORT:-8000}:8000"]
    depends_on: [replica-0, replica-1]
    restart: unless-stopped
    stop_grace_period: 150s
  replica-0:
    extends: {file: base.yaml, service: gpu}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  replica-1:
    extends: {file: base.yaml, service: gpu}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

volumes:
  cache:
  scenes:
