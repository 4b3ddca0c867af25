# A copy detector with no training: a pretrained network, whitened on your originals. Verification does the rest.
# Set data.root to a folder of originals.
data: {layout: copies, generated_queries: 100}
student:
  backbone: resnet18.tv_in1k
  size: 128
  pool: avg
  dim: native
  whiten: 512
  whiten_stages: [2, 3]
  whiten_pool: gem
  background: 10000
